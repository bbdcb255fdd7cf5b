"""One build of llama.cpp, which the `llamacpp` and `llama-server` engines share."""
