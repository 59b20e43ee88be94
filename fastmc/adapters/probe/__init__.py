"""The probe, which compares a module with its replacement on a throwaway copy with random parameters."""
