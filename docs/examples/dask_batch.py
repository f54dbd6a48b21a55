"""Ask many questions over Dask workers, under one rate limit and one budget.

REACTIVE_CHAT_MODEL=openai:gpt-4o-mini python dask_batch.py "Why is the sky blue?" "Why is grass green?"
"""

import argparse
import json
import sys

from distributed import Client, LocalCluster

from reactive_chat import ChatClient, ChatError, advisors, batch, chat_model, rate_limited
from reactive_chat.stores import RedisStore


def answer_questions(questions, client):
    """Runs on a worker, with a copy of the client. Returns one row per question, even on failure."""
    rows, batch_error = {}, None
    try:
        for row in batch(questions, lambda text: client.prompt(text).stream().content(), progress=False):
            rows[row.index] = {"error": str(row.error)} if row.error else {"answer": row.value}
    except ChatError as error:  # Such as an exhausted budget. Completed answers are billed, so keep them.
        batch_error = str(error)
    return [
        {"question": text} | rows.get(index, {"error": batch_error}) for index, text in enumerate(questions)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--redis", default="redis://127.0.0.1:6379")
    parser.add_argument("--rpm", type=int, default=500, help="requests per minute, for all workers")
    parser.add_argument("--concurrency", type=int, default=8, help="concurrent requests, for all workers")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="tokens per day, for all workers")
    parser.add_argument("--per-task", type=int, default=100, help="questions in each Dask task")
    arguments = parser.parse_args()
    questions, partition_size = arguments.questions, arguments.per_task
    if partition_size < 1:
        parser.error(f"--per-task must be at least 1, got {partition_size}")

    store = RedisStore(arguments.redis)
    model = rate_limited(chat_model(), rpm=arguments.rpm, concurrency=arguments.concurrency, store=store)
    budget = advisors.budget(tokens=arguments.tokens, period="day", store=store, name="questions")
    client = ChatClient(model, advisors=[budget], max_tokens=200)
    print(f"Tokens spent today, before: {budget.spent().tokens}", file=sys.stderr)

    failed = False
    with (
        LocalCluster(host="127.0.0.1", processes=True, dashboard_address=None) as cluster,
        Client(cluster) as dask,
    ):
        partitions = [
            questions[start : start + partition_size] for start in range(0, len(questions), partition_size)
        ]
        # pure=False stops Dask from deduplicating equal partitions.
        for task in dask.map(answer_questions, partitions, client=client, pure=False):
            for row in task.result():
                failed |= "error" in row
                print(json.dumps(row), flush=True)
    print(f"Tokens spent today, after: {budget.spent().tokens}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ChatError as error:
        sys.exit(str(error))
