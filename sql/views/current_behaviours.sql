-- One row per behaviour of each run's latest diagnosis that found any.
select behaviours.*
from behaviours
left semi join (select run_id, max(number) as number from behaviours group by run_id) as latest
    on behaviours.run_id = latest.run_id and behaviours.number = latest.number
