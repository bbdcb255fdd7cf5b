"""The path of a request between a dialect and an engine: route, lease, generate."""
