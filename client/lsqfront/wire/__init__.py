"""Turns problems, requests and solutions into the messages of proto/lsqfront/v1, and back."""

from lsqfront.wire.arrays import Load, Store
from lsqfront.wire.codec import Decoder, Encoder, decode, encode

__all__ = ["Decoder", "Encoder", "Load", "Store", "decode", "encode"]
