"""CogVideoX itself: its configs and inputs, loading, adapters, exports and sampling."""
