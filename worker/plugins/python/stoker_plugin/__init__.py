"""Stoker's plug-in for vLLM and SGLang, which lets a successor continue a stream."""
