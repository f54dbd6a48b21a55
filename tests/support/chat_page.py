"""Drives the page of the chat app or of the chat service."""

import threading

from playwright.sync_api import expect

from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import Reply


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def expect_messages(page, *texts):
    expect(page.locator(".text")).to_have_text(list(texts))


def start_answer(page, provider, *later_replies):
    """Ask "a", and wait for "One". Return the event that lets the answer end with " two"."""
    resume = threading.Event()
    provider.reply(Reply(encode_event("One"), resume, *encode_response(" two")), *later_replies)
    send_message(page, "a")
    expect_messages(page, "a", "One")
    return resume
