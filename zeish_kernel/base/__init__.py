"""Small parts that every layer may use. They import only each other and the errors."""
