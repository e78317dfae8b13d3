"""What the commands do with the engine. Each job runs in the command, with its sides in processes of their own."""
