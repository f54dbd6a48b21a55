import re
from pathlib import Path

import pytest

from tests.support.openai_chat import encode_response
from tests.support.server import Reply

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[2]
ABSOLUTE_PATH = re.compile(r"(?<![\w.])/(home|Users|root|tmp|var|usr|opt)/|site-packages|\b[A-Z]:\\\\")
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_stream_output(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def execute_notebook(notebook, directory, timeout):
    nbclient.NotebookClient(notebook, timeout=timeout, resources={"metadata": {"path": directory}}).execute()
    return get_code_cells(notebook)


@parametrize_notebooks
def test_notebook_is_committed_with_clean_outputs(path):
    cells, text = get_code_cells(nbformat.read(path, 4)), path.read_text(encoding="utf-8")
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)
    assert str(ROOT) not in text and not ABSOLUTE_PATH.search(text)


@parametrize_notebooks
@pytest.mark.timeout(600)
def test_notebook_runs_in_a_kernel(path, tmp_path):
    pytest.importorskip("mistralrs")
    committed = get_code_cells(nbformat.read(path, 4))
    executed = execute_notebook(nbformat.read(path, 4), tmp_path, 300)
    assert [bool(get_stream_output(cell)) for cell in executed] == [
        bool(get_stream_output(cell)) for cell in committed
    ]


def test_every_consumption_mode_works_in_a_cell(server, tmp_path):
    server.reply(Reply(*encode_response("Hel", "lo")))
    setup = f"""
from threading import Event
from reactive_chat import ChatClient, chat_model
request = ChatClient(chat_model("openai:gpt-test", base_url="{server.url}/v1", api_key="key")).prompt("Hi")
texts = request.stream().content()
"""
    subscribe = "received, done = [], Event()\ntexts.subscribe(received.append, on_completed=done.set)\n"
    expected_outputs = {
        "print(request.call().content())": "Hello\n",
        "for text in texts: print(text)": "Hel\nlo\n",
        "async for text in texts: print(text)": "Hel\nlo\n",
        "print(await texts, (await request.acall()).content())": "lo Hello\n",
        f"{subscribe}print(done.wait(60), received)": "True ['Hel', 'lo']\n",
        f"await texts\n{subscribe}print(done.wait(60), received)": "True ['Hel', 'lo']\n",
    }
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code) for code in (setup, *expected_outputs)]
    )
    _, *cells = execute_notebook(notebook, tmp_path, 120)
    assert {
        cell.source: get_stream_output(cell) + get_stream_output(cell, "stderr") for cell in cells
    } == expected_outputs
