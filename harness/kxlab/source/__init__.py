"""Resolves the source options to two immutable source trees and the change between them."""
