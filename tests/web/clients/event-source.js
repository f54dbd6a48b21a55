// Prints each event of a plain EventSource, until the server tells it to stop reconnecting.
const source = new EventSource(process.argv[2]);
for (const type of ["text", "finish", "done", "error"]) {
  source.addEventListener(type, ({ data }) => data && console.log(JSON.stringify([type, JSON.parse(data)])));
}
const timer = setInterval(() => source.readyState === EventSource.CLOSED && clearInterval(timer), 20);
