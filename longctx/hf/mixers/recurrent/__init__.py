"""Token mixers that go from token to token: convolutions, linear attention and state-space layers."""
