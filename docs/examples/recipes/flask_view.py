import json

from flask import Flask, Response, request

from reactive_chat import ChatClient, ChatError, chat_model

app = Flask(__name__)
client = ChatClient(chat_model())


@app.post("/ask")
def stream_answer():
    texts = client.prompt(request.json["question"]).stream().content()

    def generate_lines():
        try:
            for text in texts:
                yield json.dumps({"type": "text", "text": text}) + "\n"
            yield json.dumps({"type": "done"}) + "\n"
        except ChatError as error:
            app.logger.exception("The answer failed")
            yield json.dumps({"type": "error", "error": type(error).__name__}) + "\n"

    return Response(generate_lines(), mimetype="application/x-ndjson", headers={"X-Accel-Buffering": "no"})
