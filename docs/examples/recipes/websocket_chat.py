from urllib.parse import urlsplit

from fastapi import FastAPI, WebSocket
from reactivex.disposable import Disposable

from reactive_chat import ChatClient, chat_model
from reactive_chat.advisors import memory

app = FastAPI()
model = chat_model()


@app.websocket("/chat")
async def handle_chat(socket: WebSocket):
    # A browser lets any site open a WebSocket, so the server must reject other origins.
    origin = socket.headers.get("origin")
    if origin and urlsplit(origin).netloc != socket.headers["host"]:
        return await socket.close()
    await socket.accept()
    client = ChatClient(model, advisors=[memory()])  # The history is per connection.
    conversation = client.prompt().context(conversation_id="socket")
    subscription = Disposable()
    try:
        async for question in socket.iter_text():
            subscription.dispose()
            await socket.send_json({"type": "start"})
            texts = conversation.user(question).stream().content()
            subscription = texts.subscribe(
                lambda text: socket.send_json({"type": "text", "text": text}),
                lambda error: socket.send_json({"type": "error", "error": type(error).__name__}),
                lambda: socket.send_json({"type": "done"}),
            )
    finally:
        subscription.dispose()
