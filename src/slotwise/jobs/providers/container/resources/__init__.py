"""An op's `resources`: each kind lists its remote files, and one cache fetches and assembles them."""
