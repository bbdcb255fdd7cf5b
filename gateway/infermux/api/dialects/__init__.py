"""Each API's requests and replies, to and from the core's types. No I/O."""
