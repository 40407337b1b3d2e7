"""int8 and sparse attention: passes that rewrite a call, around the same dense kernels."""
