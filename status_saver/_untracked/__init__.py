"""Values in `UntrackedValue` channels, which LangGraph does not store."""
