"""A reply that thinks until it is told to stop, and the call that tells it."""

from urllib.parse import quote

from tests.support.models import NEVER_CLOSE

ENDLESS_THOUGHT = {
    "reasoning_max_tokens": -1,
    "max_tokens": 2000,
    "response_max_tokens": 4,
    "logit_bias": NEVER_CLOSE,
}


def answer_now(client, reply_id):
    """The router refuses a POST without a JSON body."""
    return client.http.post(f"/v1/chat/completions/{quote(reply_id)}/answer_now", json={})
