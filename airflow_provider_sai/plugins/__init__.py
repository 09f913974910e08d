"""The code that runs in Airflow's own processes: the UI routes and pages, links, and the orphan monitor."""
