"""The recorder, which runs inside a user's real job. It only reads, and needs nothing but the standard library."""
