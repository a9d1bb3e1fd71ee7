"""What passes between the caller's process and a worker: messages, the channel and frame buffers."""
