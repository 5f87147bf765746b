"""Operations with their own differentiation rules."""
