"""ReacherLoCA and RandomReacherLoCA."""
