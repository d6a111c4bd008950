"""The parameter server: shards, coordination, and the gRPC services round them."""
