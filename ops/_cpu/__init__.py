"""What every CPU kernel is built from: compilation, vectors, threads and memory."""
