"""The contract between the SDK and what serves it: operations, records and exceptions."""
