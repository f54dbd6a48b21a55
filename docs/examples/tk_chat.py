"""A Tk window that streams an answer. It uses the local model, unless REACTIVE_CHAT_MODEL names another."""

import tkinter as tk

from reactivex.disposable import SerialDisposable

from reactive_chat import ChatClient, chat_model
from reactive_chat.gui import on_tk

client = ChatClient(chat_model())
subscription = SerialDisposable()  # Assigning a new subscription disposes the previous one.

window = tk.Tk()
window.title("reactive_chat on Tk")
question = tk.Entry(window)
answer = tk.Text(window, width=64, height=14, wrap="word", padx=6, pady=6)
question.pack(fill="x", padx=10, pady=10)
answer.pack(fill="both", expand=True, padx=10, pady=(0, 10))


def append(text):
    answer.insert("end", text)
    answer.see("end")


def send_question(_event):
    answer.delete("1.0", "end")
    texts = client.prompt(question.get()).stream().content()
    subscription.disposable = texts.pipe(on_tk(window)).subscribe(append, lambda error: append(f"\n{error}"))
    question.selection_range(0, "end")


question.bind("<Return>", send_question)
question.focus()
window.mainloop()
