import reactivex

from reactive_chat import AssistantMessage, ChatResponse, Generation, Text
from reactive_chat import operators as chat


def test_a_secret_is_masked_across_a_text_subclass():
    class CustomText(Text, frozen=True):
        pass

    generations, texts = [Generation(AssistantMessage([Text("a sec"), CustomText("ret!")]))], []
    reactivex.of(ChatResponse(generations)).pipe(chat.redact("secret")).subscribe(
        lambda c: texts.append(c.text)
    )
    assert "".join(texts) == "a [REDACTED]!"
