"""The wire: protobuf messages, tensor framing, and channel and server set-up."""
