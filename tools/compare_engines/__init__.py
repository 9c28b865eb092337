"""SGLang or vLLM with and without the plugin, on one GPU and a model with random weights."""
