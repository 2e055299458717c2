# A beam with a square section.
problem:
  dimension: 3
  cells: 2
