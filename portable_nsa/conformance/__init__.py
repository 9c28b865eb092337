"""Cases that hold any provider, on any device, to the interface's contract. docs/conformance.md is the manual."""
