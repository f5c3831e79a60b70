/* Chooses the faults and their moments. The gaps between faults are counted in polls rather than in
 * time, so that faults land where most is going on, and often during the recovery from the last. */
#pragma once

void faults_begin(void);

/* Schedules a few more faults, of the kinds that must cost trainers nothing. */
void faults_resume_benign(void);

/* Injects a fault if one is due. The run calls this after each poll of a process. */
void faults_poll(void);
