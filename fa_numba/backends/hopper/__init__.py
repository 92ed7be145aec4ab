"""Attention for the H100 and H200: wgmma, TMA and warp specialisation."""
