"""An Xvfb display, and a common window interface over Qt and Tk for the test programs."""

import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("Xvfb and xdotool are not on PATH")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", "800x600x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f":{process.stdout.readline().strip()}"
        finally:
            process.terminate()


class QtWindow:
    def __init__(self):
        from PySide6.QtCore import QTimer
        from PySide6.QtWidgets import QApplication, QWidget

        from reactive_chat.gui import on_qt

        application = QApplication.instance() or QApplication([])
        self.widget = QWidget()
        self.widget.show()
        self.deliver = on_qt(self.widget)
        self.after, self.close, self.run = QTimer.singleShot, self.widget.close, application.exec


class TkWindow:
    def __init__(self):
        import tkinter

        from reactive_chat.gui import on_tk

        self.widget = tkinter.Tk()
        self.deliver = on_tk(self.widget)
        self.after, self.close, self.run = self.widget.after, self.widget.destroy, self.widget.mainloop
