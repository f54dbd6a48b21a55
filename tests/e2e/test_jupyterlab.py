"""The display in real JupyterLab, in Chromium. Set SCREENSHOTS to a directory to save screenshots."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, Server, wait_until

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("jupyterlab")
expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.timeout(300)
TIMEOUT_SECONDS = 90
SETUP = """from reactive_chat import *
from reactive_chat.notebook import show, side_by_side
from reactive_chat.testing import FakeChatModel
"""
CODE = 'def tag(x):\n\tif x < 1 and a[0] > 2:  # $HOME, $PATH\n\n\t\treturn "<b>**&amp;**</b>\\n"'
ANSWER = f"""## Why the sky is blue

Air scatters **short** waves as $1/\\lambda^4$. A prism costs $5, or $10 with `<stand>`.

1. Measure it:
   ```python
   {CODE.replace(chr(10), chr(10) + "   ")}
   ```
2. Read [the *long* story](https://example.com/sky?a=1&b=2).

| Colour | Wave | Test |
|---|---|---|
| blue | 450 nm | `a \\| b` |

\\[
I = I_0 \\frac{{8 \\pi^4 \\alpha^2}}{{\\lambda^4 R^2}}
\\]

> Sunsets are red for the same reason.
"""


class Lab:
    def __init__(self, page, directory, url):
        self.page, self.directory, self.url = page, directory, url
        self.name = None

    def open(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, *sources)]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        self.name = f"{name}.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.directory / self.name)
        self.reopen()

    def reopen(self):
        # Closing would ask whether to save.
        self.page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(widget => widget.dispose())")
        self.run_command("docmanager:open", path=self.name)
        self.page.wait_for_function(
            "name => { const c = jupyterapp.shell.currentWidget?.sessionContext;"
            " return c?.path == name && c.session?.kernel?.status == 'idle' }",
            arg=self.name,
        )

    def run_command(self, name, *, wait=True, **arguments):
        run = "jupyterapp.commands.execute(name, args)"
        body = f"await {run}" if wait else run
        self.page.evaluate(f"async ([name, args]) => {{ {body} }}", [name, arguments])

    def get_outputs(self, cell):
        return self.page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea-output")

    def save(self):
        self.run_command("docmanager:save")
        return nbformat.read(self.directory / self.name, 4)

    def take_screenshot(self, name):
        if directory := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(directory) / f"{name}.png")


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home, directory = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for plugin, values in settings.items():
        path = home / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    options = """--no-browser --allow-root --ip=127.0.0.1 --port=0 --IdentityProvider.token=test
        --expose-app-in-browser --LabApp.news_url=None --LabApp.extension_manager=readonly
        --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate""".split()
    directories = dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], str(home))
    environment = os.environ | directories | {"IPYTHONDIR": str(home / "ipython")}
    process = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=directory, env=environment)
    try:
        wait_until(lambda: any(path.stat().st_size for path in home.glob("jpserver-*.json")), TIMEOUT_SECONDS)
        url = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
        page = browser.new_page(viewport={"width": 1100, "height": 1400})
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
        page.goto(f"{url}lab?token=test")
        page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        lab = Lab(page, directory, url)
        lab.run_command("application:toggle-left-area")
        yield lab
        page.close()
    finally:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)


def test_response_streams_stops_on_interrupt_and_is_saved(lab, server):
    server.reply(
        Reply(encode_event("Air **scatters**"), encode_event("\n```python\nblue < red"), HANG),
        Reply(*encode_response("2nd")),
    )
    model = f'model = chat_model("openai:gpt-test", base_url="{server.url}/v1", api_key="key")'
    first = 'show(ChatClient(model).prompt("Hi").stream())'
    lab.open("live", model, first, "print(repr(_.text), _.result.metadata.finish_reason)", first)
    lab.run_command("notebook:run-all-cells", wait=False)
    live_output = lab.get_outputs(2)
    expect(live_output.locator("pre")).to_have_text("blue < red")
    expect(live_output).to_contain_text("streaming…")
    lab.take_screenshot("streaming")
    lab.run_command("notebook:interrupt-kernel")
    assert server.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    expect(lab.get_outputs(3)).to_have_text(r"'Air **scatters**\n```python\nblue < red' cancelled")
    expect(lab.get_outputs(4)).to_contain_text("stop")
    expect(lab.page.locator(".jp-InputPrompt").nth(4)).to_have_text("[5]:")
    assert [len(cell.outputs) for cell in lab.save().cells[:5]] == [0, 0, 1, 1, 1]
    lab.reopen()
    expect(lab.get_outputs(2).locator("strong")).to_have_text("scatters")
    expect(lab.get_outputs(2)).to_contain_text("cancelled")
    expect(lab.get_outputs(4)).to_contain_text("2nd")
    assert len(server.requests) == 2


def test_batch_bar_and_call_result_are_saved(lab):
    setup = """from dataclasses import dataclass
@dataclass
class Review:
    label: str
    tags: list[str]
client = ChatClient(FakeChatModel(('{"label":"a_b_c","tags":["$1","$2"]}', Usage(900, 100)), delay=0.01))
request, prices = client.prompt("Hi").output(Review), {"fake:*": Price(1, 1)}
rows = batch(range(40), lambda _: request.stream().entity(), checkpoint="rows.jsonl", prices=prices)"""
    lab.open("batch", setup, "rows.to_polars().head(2)", "rows.to_dataframe().head(2)", "request.call()")
    lab.run_command("notebook:run-all-cells")
    expect(lab.get_outputs(4)).to_contain_text("tokens: 900 in")
    outputs = [output.output_type for output in lab.save().cells[2].outputs]
    assert outputs == ["display_data", "execute_result"]
    lab.reopen()
    expect(lab.get_outputs(2).first).to_contain_text("$0.0400, 40,000 tokens, 0 failed")
    expect(lab.get_outputs(2).locator("progress")).to_have_attribute("value", "40")
    expect(lab.get_outputs(3).first).to_contain_text(" 0 tokens, 0 failed, 40 resumed")
    expect(lab.get_outputs(4).locator("pre")).to_contain_text('"label": "a_b_c"')
    for theme in "Dark", "Light":
        lab.run_command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        lab.take_screenshot(f"batch-{theme.lower()}")


def test_layout_in_light_and_dark_themes(lab):
    (lab.directory / "answer.md").write_text(ANSWER)
    agent = """def wavelength(colour: str) -> int: return 450
call = ToolCall("1", "function", "wavelength", '{"colour": "blue"}')
thought = Reasoning("I should **look it up**.")
model = FakeChatModel((thought, call), open("answer.md").read(), name="scripted")
ChatClient(model, tools=[wavelength]).prompt("Why?").call().chat_response()"""
    comparison = """cut = FakeChatModel(("Because of", OverloadedError("Try again later")))
side_by_side({"brief": FakeChatModel("Rayleigh **scattering**."), "cut": cut,
              "listy": FakeChatModel("- air\\n- `light`\\n```\\n" + "long " * 30)}, "Why?")"""
    lab.open("layout", agent, comparison)
    lab.run_command("notebook:run-all-cells")
    card, table = lab.get_outputs(1), lab.get_outputs(2)
    expect(card.locator("mjx-container")).to_have_count(2)
    assert card.locator("ol > li > pre").text_content() == CODE
    assert card.locator("ol > li").count() == 2
    assert card.locator("td").all_text_contents() == ["blue", "450 nm", "a | b"]
    assert card.locator("li a").get_attribute("href") == "https://example.com/sky?a=1&b=2"
    expect(card).to_contain_text("A prism costs $5, or $10 with <stand>.")
    expect(card.get_by_text("look it up")).to_be_hidden()
    expect(table).to_contain_text("Try again later")
    top_coordinates = {
        table.get_by_text(label, exact=True).bounding_box()["y"] for label in ("brief", "cut", "listy")
    }
    assert len(top_coordinates) == 1
    lab.take_screenshot("light")
    for summary in card.locator("summary").all():
        summary.click()
    expect(card.get_by_text("look it up")).to_be_visible()
    lab.run_command("apputils:change-theme", theme="JupyterLab Dark")
    expect(card.locator("pre code").first).to_have_css("color", "rgb(255, 255, 255)")
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    lab.take_screenshot("dark")


def test_model_text_runs_no_script_and_loads_no_resource(lab):
    with Server() as host:
        requested_paths = []
        host.RequestHandlerClass = type(
            "Images", (host.RequestHandlerClass,), {"do_GET": lambda self: requested_paths.append(self.path)}
        )
        image = f"{host.url}/secret.png"
        texts = [
            f'<img src="{image}" onerror="window.ran=1"><script>window.ran=1</script>',
            f"![a]({image}) ![b][1] ![1] !&#91;c]({image}) \\\\![d]({image})\n\n[1]: {image}",
            "[a](javascript:window.ran=1) <javascript:window.ran=1> [b][2]\n\n[2]: javascript:window.ran=1",
            f"$\\style{{background:url({image})}}{{x}}$ \\(\\href{{javascript:window.ran=1}}{{x}}\\)",
            "&#36;\\href{javascript:1}{x}&#36; \\begin{equation}\\href{javascript:1}{x}\\end{equation}",
            f'```mermaid\nflowchart LR\nA@{{ img: "{image}" }}\n```',
            f"`` ` `<img src={image}>\n\n- ```\n<img src={image}>\n\n</details></div><style>",
        ]
        (lab.directory / "texts.json").write_text(json.dumps(texts))
        cell_source = """import json
for text in json.load(open("texts.json")):
    script = (Reasoning(text), text, ToolCall("1", "function", text, text), ChatError(text))
    side_by_side({text: FakeChatModel(script, name=text), "": FakeChatModel(script[:3])}, "Hi")"""
        control = f'from IPython.display import Markdown\nMarkdown("![]({host.url}/control.png) $x$")'
        lab.open("untrusted", cell_source, control)
        lab.run_command("notebook:run-all-cells")
        # Control case: unsanitized Markdown does load images and typeset formulas.
        expect(lab.get_outputs(2).locator("mjx-container")).to_have_count(1)
        wait_until(lambda: requested_paths, TIMEOUT_SECONDS)
        cards = lab.get_outputs(1)
        expect(cards).to_have_count(len(texts))
        for card in cards.all():
            expect(card).to_contain_text("tool_calls")
        assert cards.locator("img, script, style, svg, iframe, mjx-container").count() == 0
        links = cards.locator("a").evaluate_all("links => links.map(link => link.protocol)")
        assert set(links) == {"http:"}
        assert lab.page.evaluate("window.ran") is None
        assert {path.partition("?")[0] for path in requested_paths} == {"/control.png"}


def test_without_markdown_it_the_source_is_displayed_as_text(lab):
    text = "# Title\n\n    <img src=x> **costs** $x$\n![a](x)"
    setup = 'import sys; sys.modules["markdown_it"] = None'
    lab.open("base", setup, f"FakeChatModel({text!r}).call('Hi')")
    lab.run_command("notebook:run-all-cells")
    card = lab.get_outputs(2)
    assert card.get_by_text("Title").inner_text() == text
    assert card.locator("img, a, h1, mjx-container").count() == 0
    lab.take_screenshot("base")
