"""A gRPC client on trio, for any service. It needs no `.proto` files and no generated code."""

from corelet.runtime.plugins.grpc._channel import (
    Call,
    Channel,
    ChannelClosedError,
    Code,
    GrpcError,
    Method,
)
from corelet.runtime.plugins.grpc._messages import Message, build_messages

__all__ = [
    "Call",
    "Channel",
    "ChannelClosedError",
    "Code",
    "GrpcError",
    "Message",
    "Method",
    "build_messages",
]
