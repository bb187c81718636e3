"""What people see in a terminal or a notebook: messages, tables, progress bars and charts."""
