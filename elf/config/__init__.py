"""Reading a config: files, flags, types and messages. The sections live beside the code they configure."""
