"""From a source of conversations to stored projections."""
