"""What the API server and `LLM` do to a request's images and videos before the engine has them."""
