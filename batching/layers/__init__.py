"""Attention, MLP, MoE, recurrent mixers, RoPE and the decoder."""
