"""Hash tables: embeddings that have a row for each int64 id that training has met."""
