"""All that touches the less stable interfaces of JAX: tracing, reading and rewriting jaxprs."""
