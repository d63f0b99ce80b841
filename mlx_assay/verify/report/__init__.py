"""The stored report, `parity.json`, and its page."""
