"""What `/metrics` reports. Only `exposition` loads prometheus-client."""
