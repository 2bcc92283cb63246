"""One module per API that clients speak. Each translates to and from the OpenAI shape that runners use."""
