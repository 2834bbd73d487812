"""What stored data means. Everything here is pure: plain values in, plain values out."""
