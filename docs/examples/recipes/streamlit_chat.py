import threading

import streamlit as st

from reactive_chat import ChatClient, ChatError, chat_model
from reactive_chat import operators as chat
from reactive_chat.advisors import memory
from reactive_chat.stores import InProcessStore

# One of each per browser tab.
store = st.session_state.setdefault("store", InProcessStore())
stop = st.session_state.setdefault("stop", threading.Event())
run_lock = st.session_state.setdefault("run_lock", threading.Lock())

client = ChatClient(chat_model(), advisors=[memory(store)])
question = st.chat_input("Ask something")

stop.set()
with run_lock:
    stop.clear()
    for message in store.messages("tab"):
        st.chat_message(message.role).text(message.text)
    if question:
        st.chat_message("user").text(question)
        placeholder, answer = st.chat_message("assistant").empty(), ""
        chunks = client.prompt(question).context(conversation_id="tab").stream().chat_response()
        try:
            for text in chunks.pipe(chat.stop_when(stop), chat.extract_text(), chat.coalesce(0.05)):
                answer += text
                placeholder.text(answer)
        except ChatError as error:
            st.error(f"The answer failed: {type(error).__name__}")
