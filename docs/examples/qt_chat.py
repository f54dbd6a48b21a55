"""A Qt window that streams an answer. It uses the local model, unless REACTIVE_CHAT_MODEL names another."""

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QApplication, QLineEdit, QPlainTextEdit, QVBoxLayout, QWidget
from reactivex.disposable import SerialDisposable

from reactive_chat import ChatClient, chat_model
from reactive_chat.gui import on_qt

client = ChatClient(chat_model())
subscription = SerialDisposable()  # Assigning a new subscription disposes the previous one.

application = QApplication([])
window = QWidget(windowTitle="reactive_chat on Qt")
question = QLineEdit(placeholderText="Ask something, and press Enter")
answer = QPlainTextEdit(readOnly=True)
layout = QVBoxLayout(window)
layout.addWidget(question)
layout.addWidget(answer)


def append(text):
    answer.moveCursor(QTextCursor.MoveOperation.End)
    answer.insertPlainText(text)


def send_question():
    answer.clear()
    texts = client.prompt(question.text()).stream().content()
    subscription.disposable = texts.pipe(on_qt(window)).subscribe(append, lambda error: append(f"\n{error}"))
    question.selectAll()


question.returnPressed.connect(send_question)
window.resize(520, 300)
window.show()
application.exec()
