"""Draft heads: small networks that predict later tokens from the target's own hidden states."""
