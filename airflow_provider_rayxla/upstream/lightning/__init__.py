"""What this package needs of Lightning beyond its public interface."""
