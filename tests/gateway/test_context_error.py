from slotwise.gateway.work import failure


def test_a_full_context_is_worded_as_clients_that_compact_expect():
    error = failure({"type": "exceed_context_size_error", "message": "600 tokens, and room for 512"}, 400)
    assert error.code == "context_length_exceeded"
    assert error.message.startswith("the prompt is too long") and "room for 512" in error.message
